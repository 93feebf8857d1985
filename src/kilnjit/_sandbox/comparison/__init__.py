"""The sandbox in which tuning compares its candidates with their reference, and times them."""
