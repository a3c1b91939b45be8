import torch

from dfq_mm.benchmark import measuring


def test_the_peak_counts_a_known_allocation_the_weights_and_their_momentum():
    network = torch.nn.Linear(8, 4)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
    network(torch.ones(8)).sum().backward()
    optimizer.step()

    def step():
        return [torch.zeros(2**18).shape for _ in range(3)]

    assert measuring.peak_tensor_bytes(step, optimizer) == 2**20 + 2 * 4 * (8 * 4 + 4)


def test_the_warm_up_is_left_out_and_the_median_block_counts(monkeypatch):
    durations = []
    monkeypatch.setattr(measuring.Stopwatch, "_now", lambda _: sum(durations))
    stopwatch = measuring.Stopwatch(warm_up=3, block_steps=2)
    for seconds in (100, 50, 50, 1, 3, 20, 40, 4, 4):
        durations.append(seconds)
        stopwatch.count_step()
    assert stopwatch.block_milliseconds() == [2000, 30_000, 4000]
    assert stopwatch.milliseconds() == 4000

    calls = iter((100, 1, 9, 2))
    assert measuring.median_milliseconds(lambda: durations.append(next(calls)), 3) == 2000
