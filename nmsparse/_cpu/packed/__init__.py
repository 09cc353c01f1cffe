"""Packed N:M matrices: packing, unpacking, and the products with W, with Wᵀ and for dw."""
