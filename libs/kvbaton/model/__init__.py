"""A model's files, shape and split, as every process reads them. None of this touches weights."""
