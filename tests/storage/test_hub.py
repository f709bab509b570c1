"""`hf://` sources, with the real huggingface_hub, and a Hub and a CDN on loopback."""

import shutil
import traceback

import pytest
from torch.utils.data import DataLoader

from indexer.storage.cache import Cache
from tdfs import (
    Index,
    IndexedShardDataset,
    RemoteError,
    SourceError,
    StaleShardError,
    TdfsError,
    TdfsWarning,
    build_index,
    make_loader,
)
from tests.support.hub import URL
from tests.support.shards import numbered_tar, numbered_tars
from tests.support.tools import FIXTURES, tdfs, torchrun

pytestmark = pytest.mark.slow  # importing huggingface_hub takes a second


@pytest.fixture
def pets(hub, folder):
    """Three shards in `data/`, which have been pushed."""
    (folder / "README.md").write_text("pets")
    samples = numbered_tars(folder / "data", 3, 10, size=10_000)
    hub.push(folder)
    return samples


@pytest.fixture
def elsewhere(hub, cache, monkeypatch):
    """Forgets all that this process and this machine know."""

    def move():
        shutil.rmtree(cache / "hub", ignore_errors=True)
        Cache().clear()
        monkeypatch.setattr("indexer.storage.remote.store._stores", [])
        hub.take_calls(), hub.cdn.take_gets()

    return move


def everything(index):
    return index.read(range(len(index)))


def files_fetched(hub):
    return len({get.path for get in hub.cdn.take_gets()})


@pytest.mark.parametrize(
    "source", ["", "/", "/data", "/data/*.tar", "/**/s-?.tar", "/data/s-{0..2}.tar", "@main/data/"]
)
def test_a_source_costs_two_api_calls_and_a_resolve_for_each_shard(source, pets, hub):
    assert everything(Index(URL + source)) == pets
    assert hub.take_calls() == (2, 3 if source.strip("/") else 5)  # two are for the card
    assert everything(Index(URL + source)) == pets
    assert hub.take_calls() == (1, 0)


def test_the_mock_is_a_hub_to_huggingface_hub(pets, hub, folder):
    from huggingface_hub import HfApi, get_hf_file_metadata

    hub.page_size, api = 2, HfApi(hub.site.url)
    names = api.list_repo_files("org/pets", repo_type="dataset")
    assert names == ["README.md", *(f"data/s-{n}.tar" for n in range(3))]
    for name in names:
        found = get_hf_file_metadata(f"{hub.site.url}/datasets/org/pets/resolve/main/{name}")
        assert (found.commit_hash, found.size) == (hub.refs["main"], (folder / name).stat().st_size)


@pytest.mark.parametrize(
    ("ref", "spelling"),
    [
        ("v1.0", "v1.0"),
        ("v1.tar", "v1.tar"),
        ("refs/convert/parquet", "refs/convert/parquet"),
        ("refs/convert/parquet", "refs%2Fconvert%2Fparquet"),
        ("refs/pr/7", "refs/pr/7"),
        ("any", None),
    ],
)
def test_revisions(ref, spelling, pets, hub, folder):
    other = numbered_tar(folder / "more" / "a b%é#@.tar", [77])
    commit = hub.push(folder, ref)
    source = f"{URL}@{spelling or commit}"
    whole = Index(source)
    assert (everything(whole), whole.locate(30).shard) == (pets + other, "more/a b%é#@.tar")
    assert everything(Index(f"{source}/more/*")) == other
    assert everything(Index(f"{source}/more/a b%é#@.tar")) == other
    assert len(Index(URL)) == 30


@pytest.mark.parametrize("source", ["", "/{0..39}/s.tar", "/*/s.tar", "/{0..39}"])
def test_many_folders_take_few_api_calls(source, hub, folder):
    expected = [numbered_tar(folder / f"{n}/s.tar", [n])[0] for n in range(40)]
    hub.push(folder)
    assert everything(build_index(URL + source, jobs=2)) == expected
    api, resolves = hub.take_calls()
    assert (api <= 10, resolves) == (True, 40)


@pytest.mark.parametrize("cache_size", ["0", "1GB"])
def test_workers_and_epochs_share_one_resolve(cache_size, pets, hub, elsewhere, monkeypatch):
    path = build_index(URL).path
    elsewhere()
    monkeypatch.setenv("TDFS_CACHE_SIZE", cache_size)
    for _epoch in range(2):
        loader = DataLoader(IndexedShardDataset(path), 5, shuffle=True, num_workers=2)
        assert sorted(n for batch in loader for n in batch["cls"].tolist()) == list(range(30))
    assert hub.take_calls() == (0, 3)


def test_ranks_share_listings_and_resolves(pets, hub, tmp_path):
    code = f"""
        from tdfs import IndexedShardDataset
        assert IndexedShardDataset({URL!r})[:]["cls"].tolist() == list(range(30))
    """
    torchrun(2, code, tmp_path)
    api, resolves = hub.take_calls()
    assert (api <= 1 + 2 * 2, resolves) == (True, 3 + 2)  # who waited for the index looks again


def test_addresses_are_not_kept_where_others_can_read_them(pets, hub, cache, elsewhere):
    path = build_index(URL).path
    assert {file.stat().st_mode & 0o777 for file in (cache / "hub").iterdir()} == {0o600}
    names = [file.name for file in (cache / "hub").iterdir()]
    elsewhere()
    (cache / "hub").mkdir()
    for name in names:
        (cache / "hub" / name).touch()
        (cache / "hub" / name).chmod(0o644)
    assert everything(Index(path)) == pets
    assert not any(file.stat().st_size for file in (cache / "hub").iterdir())


def test_a_push_changes_nothing_until_a_refresh(pets, hub, folder, tmp_path, elsewhere):
    path, old = tmp_path / "i.sqlite", tmp_path / "old.sqlite"
    running = IndexedShardDataset(build_index(URL, output=path), decode=False)
    shutil.copy(path, old)
    changed = numbered_tar(folder / "data/s-1.tar", range(50, 60), size=10_000)  # of the same size
    (folder / "data/s-2.tar").unlink()
    added = numbered_tar(folder / "data/s-3.tar", [99])
    hub.push(folder)
    elsewhere()
    assert everything(Index(old)) == pets
    elsewhere()
    newer = running.refreshed()
    assert (hub.take_calls(), files_fetched(hub)) == ((2, 4), 2)
    assert everything(newer.index) == pets[:10] + changed + added
    assert everything(running.index) == pets


def test_keys_splits_and_checkpoints_outlast_a_commit(pets, hub, folder, elsewhere):
    def described(dataset):
        parts = dataset.split(a=0.5, b=0.5)
        return [dataset.index.locate(n) for n in range(30)], parts["a"][:]["cls"].tolist()

    before = IndexedShardDataset(URL)
    loader = make_loader(before, batch_size=10)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), [batch["cls"].tolist() for batch in batches]
    expected = described(before)
    (folder / "README.md").write_text("more pets")
    commit = hub.push(folder)
    elsewhere()
    after = IndexedShardDataset(URL)
    assert (hub.take_calls(), files_fetched(hub)) == ((2, 2), 0)
    hub.site.requests.clear()
    resumed = make_loader(after, batch_size=10)
    resumed.load_state_dict(state)
    assert ([batch["cls"].tolist() for batch in resumed], described(after)) == (rest, expected)
    assert all(commit in request.path for request in hub.site.requests)


def test_a_squashed_history_loses_only_the_files_that_changed(pets, hub, folder, elsewhere):
    path = build_index(URL).path
    numbered_tar(folder / "data/s-2.tar", range(50, 60), size=10_000)
    hub.push(folder), hub.squash(), elsewhere()
    assert Index(path).read(range(20)) == pets[:20]
    with pytest.raises(StaleShardError, match=r"s-2\.tar: the Hub no longer has commit"):
        Index(path).read([25])


def test_an_index_that_names_no_commit_follows_the_branch(hub, tmp_path, elsewhere):
    """The first release made this one, of the same shards on this mock."""
    top = shutil.copytree(FIXTURES / "hub-format-1", tmp_path / "released")
    path, pets = top / "index.sqlite", numbered_tars(tmp_path / "expected", 3, 3)
    hub.push(top / "shards")
    loader = DataLoader(IndexedShardDataset(path), 2, num_workers=2)
    assert [n for batch in loader for n in batch["cls"].tolist()] == list(range(9))
    assert hub.take_calls() == (2, 3)
    shutil.copy(path, pinned := tmp_path / "pinned.sqlite")
    elsewhere()
    build_index(URL, output=pinned)
    assert files_fetched(hub) == 0
    numbered_tar(top / "shards/s-2.tar", range(50, 53))
    hub.push(top / "shards"), elsewhere()
    assert (everything(Index(pinned)), Index(path).read([3])) == (pets, [pets[3]])
    with pytest.raises(StaleShardError, match=r"s-2\.tar: a commit has changed"):
        Index(path).read([8])


def test_split_archives_are_pinned_too(pets, hub, folder, elsewhere):
    whole = (folder / "data/s-0.tar").read_bytes()
    (folder / "x.tar.aa").write_bytes(whole[:50_001])
    (folder / "x.tar.ab").write_bytes(whole[50_001:])
    hub.push(folder), build_index(f"{URL}/x.tar.*")
    first, _ = hub.refs["main"], hub.push(folder)
    path = build_index(f"{URL}/x.tar.*").path
    (folder / "x.tar.ab").unlink()
    del hub.commits[first]
    hub.push(folder), elsewhere()
    assert everything(Index(path)) == pets[:10]


def test_an_index_that_was_pushed_with_its_shards(pets, hub, folder):
    path = build_index(folder).path
    hub.push(folder)
    pushed = Index(f"{URL}/tdfs.sqlite")
    assert everything(Index(path, root=URL)) == pets
    (folder / "data/s-2.tar").unlink()
    build_index(folder), hub.push(folder), Cache().clear()
    assert (len(Index(f"{URL}/tdfs.sqlite")), everything(pushed)) == (20, pets)


def test_an_expired_address_is_resolved_once_more(pets, hub, waits, monkeypatch):
    monkeypatch.setenv("TDFS_RETRIES", "0")
    index = Index(URL)
    for _ in range(4):
        Cache().clear(), hub.take_calls(), hub.expire()
        assert index.read([0, 9, 10, 19]) == [pets[n] for n in (0, 9, 10, 19)]
        assert hub.take_calls() == (0, 2)


def test_an_address_that_never_works_is_an_error_without_it(pets, hub, waits):
    index = Index(URL)
    Cache().clear()
    hub.cdn.alter = lambda *_: (403, {}, b"")
    with pytest.raises(SourceError, match=r"data/s-0\.tar: 403 Forbidden") as caught:
        index.read([0])
    assert hub.signature not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("quota", ["api", "resolvers"])
def test_a_spent_quota_is_waited_for(quota, pets, hub, monkeypatch):
    def sleep(seconds):
        waits.append(seconds)
        hub.left[quota] = 100

    waits, hub.left[quota] = [], 1
    monkeypatch.setattr("indexer.storage.remote.retries.sleep", sleep)
    with pytest.warns(TdfsWarning, match="429 .* a wait of 55 s"):
        assert everything(build_index(URL, jobs=1)) == pets
    assert set(waits) == {55}


def test_files_that_git_keeps_are_downloaded_once(pets, hub, folder):
    shutil.copytree(FIXTURES / "mds", folder / "mds")
    hub.token = "hf_s3cret"
    hub.push(folder, in_git=(".tar", ".json"))
    options = {"storage_options": {"token": hub.token}}
    assert everything(Index(f"{URL}/data", **options)) == pets
    assert hub.take_calls() == (2, 2 * 3)
    assert everything(Index(f"{URL}/mds", **options)) == everything(Index(folder / "mds"))


def test_a_renamed_repository(pets, hub, elsewhere):
    path = build_index(URL).path
    hub.name, hub.token, options = "other/animals", "hf_s3cret", {"token": "hf_s3cret"}
    elsewhere()
    index = Index(path, storage_options=options)
    assert [index.read([n])[0] for n in range(30)] == pets
    assert hub.take_calls() == (0, 3 + 1)
    assert everything(Index(f"{URL}/data", storage_options=options)) == pets


@pytest.mark.parametrize("given_by", ["variable", "login", "options", "options for hf"])
def test_the_token_goes_to_the_hub_alone(given_by, pets, hub, cache, tmp_path, monkeypatch):
    token = hub.token = "hf_t0ken"
    hub.page_size, hub.links_to = 2, hub.cdn.url  # as a mirror's links name another host
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login git password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    if given_by == "variable":
        monkeypatch.setenv("HF_TOKEN", token)
    elif given_by == "login":
        (tmp_path / "home").mkdir(exist_ok=True)
        (tmp_path / "home" / "token").write_text(token)
    options = {"options": {"token": token}, "options for hf": {"hf": {"token": token}}}
    index = Index(URL, storage_options=options.get(given_by))
    assert everything(index) == pets
    assert (hub.tokens_at_site, hub.tokens_at_cdn) == ({f"Bearer {token}"}, {None})
    assert hub.signature.encode() not in index.path.read_bytes()
    assert not any(token.encode() in f.read_bytes() for f in cache.rglob("*") if f.is_file())
    Cache().clear()
    with pytest.raises(SourceError, match="private and no token"):  # nor another token's addresses
        Index(index.path, storage_options={"token": False}).read([0])


def test_the_endpoint_may_be_an_option(pets, hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.cdn.url)
    assert everything(Index(URL, storage_options={"endpoint": f"{hub.site.url}/"})) == pets


@pytest.mark.parametrize(
    ("source", "is_gated", "token", "message"),
    [
        (URL, False, None, "org/pets does not exist, or it is private and no token.*HF_TOKEN"),
        (URL, False, "hf_wr0ng", "private and your token is not valid for it"),
        (URL, True, None, r"README\.md: the dataset org/pets is gated, and no token.*HF_TOKEN"),
        (URL, True, "hf_wr0ng", "gated, and your token has no access to it"),
        (URL, True, True, "no Hugging Face token was found"),
        ("hf://datasets/org/cats/{0..99}.tar", False, "hf_g00d", "org/cats does not exist"),
        (f"{URL}@v9/*.tar", False, "hf_g00d", "has no branch, tag or commit 'v9'"),
        (f"{URL}/data/s-9.tar", False, "hf_g00d", "s-9.tar: no such file in commit"),
        (f"{URL}/none/", False, "hf_g00d", "none/: no shards found"),
        ("hf://datasets/pets", False, None, "hf://datasets/ORG/NAME"),
        ("hf://datasets/org/*/a.tar", False, None, "hf://datasets/ORG/NAME"),
    ],
)
def test_refusals_say_what_to_do(source, is_gated, token, message, pets, hub):
    hub.token, hub.is_gated = "hf_g00d", is_gated
    with pytest.raises(TdfsError, match=message) as caught:
        Index(source, storage_options={"token": token})
    assert "wr0ng" not in "".join(traceback.format_exception(caught.value))
    assert sum(hub.take_calls()) <= 5


def test_offline_an_index_gives_what_is_cached(pets, hub, monkeypatch):
    path = build_index(URL).path
    assert Index(path).read([5]) == [pets[5]]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert Index(path).read([5]) == [pets[5]]
    with pytest.raises(RemoteError, match="HF_HUB_OFFLINE"):
        Index(path).read([25])


def test_commands(pets, hub, folder):
    tdfs("index", URL, "--hash")
    assert tdfs("cat", URL, "data/s-1.tar/000012.cls").stdout == b"12"
    tdfs("verify", URL, "--deep")
    assert hub.take_calls()[1] == 5


@pytest.mark.parametrize("name", ["top.tar", "data/top.tar"])
def test_a_named_file_lists_no_folder_below_its_own(name, hub, folder):
    (folder / "data/many").mkdir(parents=True)
    for number in range(30):
        (folder / f"data/many/{number}.jpg").write_text("x")
    numbered_tar(folder / name, range(3))
    hub.push(folder)
    hub.page_size = 5
    assert len(Index(f"{URL}/{name}")) == 3
    assert hub.take_calls() == (2, 1)


def test_white_space_around_a_token_is_dropped(pets, hub):
    hub.token = "hf_secret"
    assert everything(Index(URL, storage_options={"token": " hf_secret\r\n"})) == pets


def test_a_slash_in_a_branch_s_name_is_explained(pets, hub, folder):
    hub.push(folder, "fix/labels")
    with pytest.raises(SourceError, match="%2F"):
        Index(f"{URL}@fix/labels/data")
    assert everything(Index(f"{URL}@fix%2Flabels/data")) == pets
