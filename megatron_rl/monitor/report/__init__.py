"""The `report` command turns a run's folder into one HTML page that needs no network. See docs/runs.md.

`files` and `rollouts` read the folder. `charts` and `samples` prepare the curves and the samples.
`page` fills the templates for one run, and `comparison` for several.
"""
