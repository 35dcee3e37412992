"""A run: how it starts or resumes, its folder, and its watchdog."""
