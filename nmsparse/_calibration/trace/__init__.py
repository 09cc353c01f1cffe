"""What a model is made of: its blocks, its weights, and the order in which it uses them."""
