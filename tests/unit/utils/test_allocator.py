"""Expandable segments are turned on for a run, and never against the user's settings."""

import pytest
import torch

from megatron_rl.utils import allocator

settings = torch._C._accelerator_getAllocatorSettings


@pytest.fixture(autouse=True)
def with_a_gpu(monkeypatch):
    """torch keeps the allocator's settings also where there is no GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    before = settings()
    torch._C._accelerator_setAllocatorSettings("")
    yield
    torch._C._accelerator_setAllocatorSettings(before)


def test_each_run_in_a_process_gets_them_except_for_a_buffer_that_it_shares():
    for _ in range(2):
        with allocator.expandable_segments():
            with allocator.without_expandable_segments():
                assert settings() == "expandable_segments:False"
            assert settings() == "expandable_segments:True"
        assert settings() == ""


@pytest.mark.parametrize("own", ["expandable_segments:False", "max_split_size_mb:64"])
def test_the_users_settings_are_kept(own):
    torch._C._accelerator_setAllocatorSettings(own)
    with allocator.expandable_segments():
        with allocator.without_expandable_segments():
            pass
        assert settings() == own
    assert settings() == own
