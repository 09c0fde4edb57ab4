"""The embedding store. It knows no model: a pipeline hands it rows and a way to encode them."""
