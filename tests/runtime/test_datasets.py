import logging
import os
from pathlib import Path

import pytest
from PIL import Image

from offramp.data.datasets import Dataset, read_dataset
from offramp.data.walking import find_images
from offramp.errors import DataError

COMPOSED, DECOMPOSED = "caf\u00e9", "cafe\u0301"


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("not decoded")


def listing(root, purpose="fit"):
    dataset = read_dataset(root, purpose)
    names = [path.relative_to(root).as_posix() for path in dataset.paths]
    return list(zip(names, dataset.labels, strict=True))


def read_csv(folder, text, encoding="utf-8"):
    (folder / "list.csv").write_bytes(text.encode(encoding))
    return read_dataset(folder / "list.csv", "fit")


def test_class_folders_keep_their_names_and_subfolders(tmp_path):
    expected = [("007/a.JPG", "007"), ("7/a.png", "7"), ("7/day/b.heic", "7"), ("a b/c.tif", "a b")]
    make(tmp_path, *(name for name, _ in reversed(expected)))
    assert listing(tmp_path) == expected
    dataset = read_dataset(str(tmp_path), "fit")
    assert dataset.classes == ["007", "7", "a b"]
    assert dataset.groups == [None] * 4


def test_litter_is_skipped_and_counted(tmp_path, caplog):
    litter = [".DS_Store", "__MACOSX/a/._1.jpg", ".ipynb_checkpoints/1.jpg", "README.txt"]
    litter += ["a/._1.jpg", "a/Thumbs.db", "a/notes.txt", "b/@eaDir/1.jpg"]
    make(tmp_path, "a/1.jpg", "b/1.jpg", *litter)
    os.mkfifo(tmp_path / "b/pipe")
    with caplog.at_level(logging.INFO):
        assert listing(tmp_path) == [("a/1.jpg", "a"), ("b/1.jpg", "b")]
    assert caplog.messages == ["Hidden or non-image entries skipped: 9"]


@pytest.mark.parametrize("name", ["a/picture", "a/picture.txt"])
def test_a_picture_with_a_wrong_extension_is_included(tmp_path, name):
    make(tmp_path, name)
    Image.new("RGB", (2, 2)).save(tmp_path / name, "PNG")
    assert listing(tmp_path) == [(name, "a")]


def test_an_image_outside_the_class_folders_is_named(tmp_path, caplog):
    make(tmp_path, "a/1.jpg", "loose.jpg")
    assert listing(tmp_path) == [("a/1.jpg", "a")]
    assert "loose.jpg" in caplog.text


def test_unicode_forms_are_one_class(tmp_path):
    make(tmp_path, f"{COMPOSED} 1/1.jpg", f"{DECOMPOSED}\N{NO-BREAK SPACE}1/2.jpg")
    assert read_dataset(tmp_path, "fit").labels == [f"{COMPOSED} 1"] * 2


def test_links_are_followed_and_loops_end(tmp_path):
    make(tmp_path, "data/a/1.jpg", "x/2.jpg", "y/3.jpg")
    links = {"data/b": "x", "data/a/up": ".", "data/a/lost": "gone", "x/to": "y", "y/fro": "x"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    expected = [("a/1.jpg", "a"), ("a/lost", "a"), ("b/2.jpg", "b"), ("b/to/3.jpg", "b")]
    assert listing(tmp_path / "data") == expected


def test_an_empty_class_matters_only_when_fitting(tmp_path):
    make(tmp_path, "a/1.jpg", "bare/.DS_Store")
    with pytest.raises(DataError, match="bare holds no images"):
        read_dataset(tmp_path, "fit")
    assert listing(tmp_path, "evaluate") == listing(tmp_path, "calibrate") == [("a/1.jpg", "a")]


@pytest.mark.parametrize(
    ("splits", "purpose", "chosen"),
    [
        ("train val test", "fit", "train"),
        ("train val test", "calibrate", "val"),
        ("train val test", "evaluate", "test"),
        ("train val", "evaluate", "val"),
        ("train", "evaluate", "train"),
        ("val test", "evaluate", "test"),
        ("Train Validation extras", "calibrate", "Validation"),
    ],
)
def test_the_purpose_chooses_the_split(tmp_path, splits, purpose, chosen):
    make(tmp_path, *(f"{split}/a/1.jpg" for split in splits.split()))
    assert listing(tmp_path, purpose) == [(f"{chosen}/a/1.jpg", "a")]


@pytest.mark.parametrize("classes", [["bus", "train"], ["invalid", "valid"], ["train"]])
def test_a_class_may_have_the_name_of_a_split(tmp_path, classes):
    make(tmp_path, *(f"{name}/1.jpg" for name in classes))
    assert read_dataset(tmp_path, "evaluate").classes == classes


@pytest.mark.parametrize(
    ("files", "purpose", "cause"),
    [
        ([], "fit", "No such file"),
        (["1.jpg"], "fit", "no class folders"),
        (["a/notes.txt"], "evaluate", "no labelled images"),
        (["train/1.jpg", "test/1.jpg"], "fit", "train has no class folders"),
        (["train/a/1.jpg", "test/a/1.jpg"], "calibrate", "no val/ folder"),
        (["val/a/1.jpg", "test/a/1.jpg"], "fit", "no train/ folder"),
    ],
)
def test_an_unusable_folder_names_its_cause(tmp_path, files, purpose, cause):
    make(tmp_path / "data", *files)
    with pytest.raises(DataError, match=cause):
        read_dataset(tmp_path / "data", purpose)


def test_an_empty_path_is_not_the_current_folder():
    with pytest.raises(DataError, match="path of the data is empty"):
        read_dataset("", "fit")


@pytest.mark.parametrize(
    "text",
    [
        'path,label\na/1.jpg,007\n"b/2,3.jpg",7\n',
        "\ufeffPath;LABEL\r\na/1.jpg;007\r\nb/2,3.jpg;7",
        "label\tpath\r007\ta/1.jpg\r7\tb/2,3.jpg\r",
        'My "list, May;\nsep=;\n\n"path";"label"\n;\na/1.jpg;007\n\nb/2,3.jpg;7\n;\n',
        ',path , label,note\n0, a\\1.jpg , 007,"x\ny"\n1, ".\\b\\2,3.jpg", 7\n',
        "path;label\na/1.jpg;007\n\ufeffpath;label\nb/2,3.jpg;7\n",
        "path;label;group\nC:\\Users\\me\\a\\1.jpg;007;\nc:/Users/me/b/2,3.jpg;7;\n",
    ],
)
def test_lists_as_spreadsheets_save_them(tmp_path, text):
    make(tmp_path, "a/1.jpg", "2,3.jpg")  # the second row's file is missing, but has a namesake
    paths = [tmp_path / "a/1.jpg", tmp_path / "b/2,3.jpg"]
    assert read_csv(tmp_path, text) == Dataset(paths, ["007", "7"], [None, None])


def test_a_list_with_groups_absolute_paths_and_accents(tmp_path):
    make(tmp_path, f"{DECOMPOSED}.jpg")
    text = f"path,label,group\n{COMPOSED}.jpg,{DECOMPOSED},01\n{tmp_path}/b.jpg,NA,\n"
    dataset = read_csv(tmp_path, text)
    assert dataset.paths[0].exists() and dataset.paths[1] == tmp_path / "b.jpg"
    assert (dataset.labels, dataset.groups) == ([COMPOSED, "NA"], ["01", None])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no row names the columns"),
        ("1.jpg,a,3,4\n", "no row names the columns"),
        ("path,label\n", "no labelled images"),
        ("path,label,Label\n", "two columns are named 'label'"),
        ("Title\npath,label\n\n1.jpg\n", "line 4 has no label"),
        ("path,label\n,a\n", "line 2 has no path"),
        ("path,label\n1,2.jpg,a\n", "line 2 has more cells"),
        ('path,label\n1.jpg,"a\n2.jpg,b\n', "line 2 .* check its quotes"),
    ],
)
def test_an_unusable_list_names_its_cause(tmp_path, text, cause):
    with pytest.raises(DataError, match=cause):
        read_csv(tmp_path, text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_not_guessed(tmp_path, encoding):
    with pytest.raises(DataError, match="CSV UTF-8"):
        read_csv(tmp_path, f"path,label\n1.jpg,{COMPOSED}\n", encoding)


def test_find_images_keeps_the_order_given(tmp_path):
    make(tmp_path, "notes.txt", "d/b.jpg", "d/a/2.png", "d/a/._2.png", "d/notes.txt")
    found = find_images(tmp_path / name for name in ["notes.txt", "d", "gone", "d/a"])
    expected = ["notes.txt", "d/a/2.png", "d/b.jpg", "gone", "d/a/2.png"]
    assert list(found) == [tmp_path / name for name in expected]


def test_find_images_is_lazy():
    paths = iter(["1.jpg", "2.jpg"])
    assert next(find_images(paths)) == Path("1.jpg")
    assert list(paths) == ["2.jpg"]


def test_a_forbidden_folder_does_not_end_the_search(tmp_path, monkeypatch):
    make(tmp_path, "a/1.jpg", "b/2.jpg")
    list_folder = Path.iterdir

    def forbid_a(folder):  # chmod would not stop a test that runs as root
        if folder.name == "a":
            raise PermissionError
        return list_folder(folder)

    monkeypatch.setattr(Path, "iterdir", forbid_a)
    assert list(find_images([tmp_path])) == [tmp_path / "a", tmp_path / "b/2.jpg"]
