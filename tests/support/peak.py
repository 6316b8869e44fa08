from torch.profiler import ProfilerActivity, profile


def peak_of(work):
    """The most that torch's CPU allocator holds for `work` at one time, kernels' own buffers included."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = peak = 0
    for event in events:
        held += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, held)
    return peak
