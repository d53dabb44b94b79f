import pytest


class Playback:
    """A clock that shows pytest-benchmark the samples of our timer. Its own clock would not wait for the GPU."""

    seconds = 0.0

    def now(self):
        return self.seconds

    def advance(self, samples_ms):
        self.seconds += next(samples_ms) / 1000


PLAYBACK = Playback()


@pytest.mark.benchmark(timer=PLAYBACK.now)
def test_job(job, session, benchmark):
    session.run([job])
    row = session.results.rows[job.key]
    assert row.error is None, f"{row.error}; see {session.worker.log}"
    if "ms" not in row.series:
        pytest.skip("; ".join(row.notes))
    benchmark.group = f"{job.key.kind} {job.key.name}"
    if session.scenario.rehearsing:
        benchmark.disabled = True
    else:
        benchmark.extra_info.update(row.metrics)
    benchmark.pedantic(PLAYBACK.advance, (iter(row.series["ms"]),), rounds=len(row.series["ms"]))
