"""`report`: a run's folder as one page that needs no network. See docs/monitoring.md."""
