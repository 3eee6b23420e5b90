import os

from wrappers import check_random_stack


def test_random_stacks_of_wrappers_match_float64(device):
    for seed in range(int(os.environ.get("KLOSS_RANDOM_STACKS", 120))):
        check_random_stack(seed, device)
