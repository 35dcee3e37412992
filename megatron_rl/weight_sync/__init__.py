"""The weight sync carries a trainer's weights to its engines, and checks what arrived."""
