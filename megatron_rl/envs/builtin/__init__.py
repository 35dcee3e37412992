"""The environments and tools that ship with the package."""
