"""The user's files, tables and archives -> rows. It knows no model."""
