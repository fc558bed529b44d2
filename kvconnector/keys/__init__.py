"""What a stored block's key is made of: the prefix, the model's identity, the layout and the namespace."""
