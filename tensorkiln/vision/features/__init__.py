"""Any image encoder that transformers loads."""
