"""Media files, lists and archives -> rows."""
