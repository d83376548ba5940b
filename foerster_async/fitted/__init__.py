"""A trained model, its file, and the migrations of older files."""
