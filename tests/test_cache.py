"""What is cached is verified, and a cache that cannot be written still serves."""

import pytest
from filelock import FileLock

from support import base, cli, toy_data


@pytest.fixture
def preview(tmp_path, monkeypatch):
    monkeypatch.setenv("LORA_KIT_CACHE", str(tmp_path / "cache"))
    return lambda count: cli("preview", base("dream"), "--data", toy_data(tmp_path / "d.jsonl", count), "--json")


@pytest.mark.parametrize("name", ["tokens.bin", "index.bin", "summary.json"])
def test_a_zeroed_block_is_noticed_and_the_entry_made_again(name, preview, tmp_path):
    wanted, (path,) = preview(9).out, tmp_path.glob(f"cache/examples/*/{name}")
    whole = path.read_bytes()
    path.write_bytes(whole[:20] + bytes(16) + whole[36:])
    assert preview(9).out == wanted and path.read_bytes() == whole


def test_a_read_only_cache_is_used_and_what_it_lacks_is_computed(preview, tmp_path, monkeypatch):
    wanted, acquire = preview(9).out, FileLock.acquire

    def refusing(lock, *arguments, **options):  # file permissions would not stop root
        if str(tmp_path) in str(lock.lock_file):
            raise PermissionError(lock.lock_file)
        return acquire(lock, *arguments, **options)

    monkeypatch.setattr(FileLock, "acquire", refusing)
    kept, lacking = preview(9), preview(4)
    assert kept.out == wanted and "read-only" not in kept.err
    assert lacking.out.splitlines() == wanted.splitlines()[:4] and "read-only" in lacking.err
