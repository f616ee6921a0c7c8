from benchmarks.compare import compute_ratios


def test_compute_ratios_pairs_each_measurement_with_fastest_peer_form():
    rows = compute_ratios(
        [
            ("ours", "on device", 12.0),
            ("usual", "eager", 3.0),
            ("tuned", "compiled", 8.0),
            ("tuned", "eager", 6.0),
            ("ours", "host to host", 10.0),
            ("tuned", "eager", 5.0),
        ]
    )
    assert [(row["shape"], row["peer"], row["form"], row["ratio"]) for row in rows] == [
        ("on device", "usual", "eager", 4),
        ("on device", "tuned", "compiled", 1.5),
        ("host to host", "tuned", "eager", 2),
    ]
