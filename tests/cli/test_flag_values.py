import pytest

from poolkeeper.api.spellings import cores, duration, indexes, size

TYPED = {
    size: {"4GB": "4Gi", "4G": "4Gi", "4 gb": "4Gi", "500M": "500Mi", "1.5GiB": "1.5Gi", "512m": "512Mi"},
    cores: {"2": "2", "2 cores": "2", "0.5": "0.5", "500m": "500m", "4cpus": "4"},
    duration: {
        "90min": "90m",
        "02:00:00": "2h",
        "30": "30m",
        "10:30": "10m30s",
        "2-12": "2d12h",
        "1h 30 mins": "1h30m",
    },
    indexes: {"6, 18": "6,18", "[0-9]": "0-9", "1 2 - 4,": "1,2-4"},
}


@pytest.mark.parametrize(("rewrite", "typed"), [(rewrite, typed) for rewrite in TYPED for typed in TYPED[rewrite]])
def test_common_spellings_are_rewritten(rewrite, typed):
    assert rewrite(typed) == TYPED[rewrite][typed]


@pytest.mark.parametrize(
    ("rewrite", "typed"), [(size, "4000"), (size, "lots"), (cores, "-1"), (duration, "1 month"), (indexes, "0-9:2")]
)
def test_what_is_doubtful_is_refused(rewrite, typed):
    with pytest.raises(ValueError, match="write"):
        rewrite(typed)
