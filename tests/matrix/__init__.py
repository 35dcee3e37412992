import pytest

pytest.register_assert_rewrite("matrix.commands", "matrix.plain_models", "matrix.twins")
