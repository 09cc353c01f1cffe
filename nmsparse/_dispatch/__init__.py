"""The interface of the two back ends, and products as cached plans."""
