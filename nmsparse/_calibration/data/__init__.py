"""The tokens to calibrate on: files of text, windows, and text that the model writes."""
