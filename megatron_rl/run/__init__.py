"""This package puts a run together from its config, starts or resumes it, and watches over it."""
