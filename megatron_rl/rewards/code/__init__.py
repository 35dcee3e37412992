"""The `code` reward, which runs a response's program against the row's tests. docs/rewards.md lists their formats.

`code_blocks` finds the program in a reply. `cases` reads a row's tests, and `statements` checks that tests written in
Python can fail. `grading` runs each test in the sandbox, where `harness` loads and calls the program.
"""
