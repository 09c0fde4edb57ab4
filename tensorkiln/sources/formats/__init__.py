"""The forms in which datasets come. Each gives both pictures and captions."""
