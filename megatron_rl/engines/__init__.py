"""This package starts inference engines, and brings requests and weights to them."""
