"""What a model folder declares, besides its tokenizer and config. Only loading needs torch."""
