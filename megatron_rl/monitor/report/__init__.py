"""The `report` command turns a run's folder into one page that needs no network. See docs/runs.md."""
