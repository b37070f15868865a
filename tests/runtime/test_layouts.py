"""Data sets as their hosts lay them out. A file's text is a list; None stands for an image."""

import pytest

from offramp.data.datasets import read_dataset
from offramp.errors import DataError


def under(*folders, names=("a/1.jpg", "b/2.jpg")):
    return {f"{folder}/{name}": None for folder in folders for name in names}


def flat(*folders):
    return under(*folders, names=("1.jpg", "2.jpg"))


def read(root, files, purpose="fit", data=".", **options):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text or "not decoded")
    dataset = read_dataset(root / data, purpose, **options)
    names = (path.relative_to(root).as_posix() for path in dataset.paths)
    return dict(zip(names, dataset.labels, strict=True))


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("training_set", "test_set", flat("single_prediction")),
        ("seg_train/seg_train", "seg_test/seg_test", flat("seg_pred/seg_pred")),
        ("archive/fruits/Training", "archive/fruits/Test", {"archive/README.txt": "Fruit, 2019"}),
        ("TrainData", "ValidationData", {}),
        ("train2017", "eval2017", {}),
        ("train", "dev", flat("test1")),
        ("trainset", "holdout", {}),
    ],
)
def test_splits_have_many_names_and_wrappers(tmp_path, train, test, others):
    files = under(train, test) | others
    for purpose, folder in (("fit", train), ("evaluate", test)):
        assert read(tmp_path, files, purpose) == {
            f"{folder}/a/1.jpg": "a",
            f"{folder}/b/2.jpg": "b",
        }


def test_each_class_may_hold_the_splits(tmp_path):
    files = under("a", "b", names=("train/1.jpg", "test/2.jpg"))
    assert read(tmp_path, files) == {"a/train/1.jpg": "a", "b/train/1.jpg": "b"}
    assert read(tmp_path, files, "evaluate") == {"a/test/2.jpg": "a", "b/test/2.jpg": "b"}


def test_classes_whose_names_hold_a_splits_are_classes(tmp_path):
    assert {*read(tmp_path, flat("bullet_train", "test_tube")).values()} == {
        "bullet_train",
        "test_tube",
    }


def test_a_models_class_is_no_wrapper(tmp_path):
    assert {*read(tmp_path, under("cat"), "evaluate", classes=["cat", "dog"]).values()} == {"cat"}


ONE_HOT = "filename, a, b, Unlabeled\n1.jpg, 1, 0, 0\n2.jpg, 0, 1, 0\n3.jpg, 0, 0, 1\n"
LINES = '{"file_name": "1.jpg", "label": "a"}\n\n{"label": ["b"], "file_name": "2.jpg"}\n'
SUBMISSION = {"sample_submission.csv": "id,label\n1,a\n2,a\n", "test.csv": "id\n1\n2\n"}


@pytest.mark.parametrize(
    ("lists", "data"),
    [
        ({"train.csv": "id,label\n1,a\n2,b\n"} | SUBMISSION, "train.csv"),
        ({"train.csv": "id,label\n1,a\n2,b\n"} | SUBMISSION, "."),
        ({"renamed.csv": "path,label\n1,a\n2,b\n"}, "renamed.csv"),
        ({"labels.csv": "id,breed\n1,a\n2,b\n"}, "."),
        ({"train.csv": ",Image ID,has_cactus\n0,1.jpg,a\n1,2.jpg,b\n"}, "."),
        ({"train/_classes.csv": ONE_HOT, "test/_classes.csv": ONE_HOT}, "."),
        ({"train/_classes.csv": ONE_HOT}, "train"),
        ({"train/metadata.jsonl": LINES}, "."),
        ({"train/metadata.csv": "file_name,width,category\n1.jpg,9,a\n2.jpg,9,b\n"}, "."),
        ({"train.txt": "1.jpg a\n2.jpg b\n", "classes.txt": "a\nb\n"}, "."),
        ({"meta/train.txt": "1.jpg a\n2.jpg\tb\n"}, "meta/train.txt"),
        (
            {"all.csv": "id,label,split\n1,a,train\n2,b,train\n1,b,test"},
            "all.csv",
        ),
    ],
)
def test_lists_as_hosts_write_them(tmp_path, lists, data):
    files = flat("train", "test") | lists
    assert read(tmp_path, files, data=data) == {"train/1.jpg": "a", "train/2.jpg": "b"}


def test_a_sample_submission_gives_no_labels(tmp_path):
    files = flat("train", "test") | {"train.csv": "id,label\n1,a\n2,b\n"} | SUBMISSION
    assert read(tmp_path, files, "evaluate") == {"train/1.jpg": "a", "train/2.jpg": "b"}


def test_ids_are_found_in_several_folders_but_never_in_another_split(tmp_path):
    files = {"part_1/1.jpg": None, "part_2/2.png": None, "test/1.jpg": None, "test/3.jpg": None}
    files["list.csv"] = "image_id,dx\n1,a\n2,b\n3,c\n"
    assert read(tmp_path, files, data="list.csv") == {
        "part_1/1.jpg": "a",
        "part_2/2.png": "b",
        "3": "c",
    }


def test_a_list_that_only_numbers_the_folders_leaves_their_names(tmp_path):
    files = {"a/1.jpg": None, "b/2.jpg": None, "list.txt": "a/1.jpg 0\nb/2.jpg 1\n"}
    assert read(tmp_path, files) == {"a/1.jpg": "a", "b/2.jpg": "b"}


@pytest.mark.parametrize(
    ("files", "data", "cause"),
    [
        (under("lab", "field"), ".", r"same subfolders \('a', 'b'\)"),
        (under("v1/train", "v1/test", "v2/train", "v2/test"), ".", "each hold a data set"),
        (under("train_a", "train_b"), ".", "may be the train split"),
        (flat("p1", "p2") | {"m.csv": "path,dx\np1/1.jpg,a\np1/2.jpg,b\n"}, ".", "other classes"),
        (flat("images", "masks") | {"l.csv": "id,label\n1,a\n"}, "l.csv", "may be .* --include"),
        (flat("x") | {"l.csv": "id,class,target\n1,a,b\n"}, ".", "either 'class' or 'target'"),
        (flat("x") | {"l.csv": "id,age,sex\n1,50,f\n"}, "l.csv", r"\(id, age, sex\)"),
        (flat("x") | {"l.csv": "id,a,b\n1,1,1\n"}, "l.csv", "line 2 marks both 'a' and 'b'"),
        (flat("x") | {"l.csv": "id,a,b\n1,0,1\n2,n/a,0\n"}, "l.csv", "line 3 has 'n/a' under 'a'"),
        (flat("x") | {"l.csv": "filename,class,xmin\n1.jpg,a,3\n"}, "l.csv", "boxes"),
        (flat("x") | {"l.csv": "id,label\n1,a\n", "m.csv": "id,label\n1,b\n"}, ".", "Both"),
        ({"l.jsonl": '{"image": "1.jpg", "labels": [1, 2]}'}, "l.jsonl", "several labels"),
        ({"l.jsonl": "{"}, "l.jsonl", "line 1 is not a JSON object"),
        ({"photos.tar.gz": "x"}, "photos.tar.gz", "archive; unpack it"),
        ({"photos.ZIP": "x"}, ".", "Unpack it"),
        ({"l.xlsx": "x"}, "l.xlsx", "CSV UTF-8"),
    ],
)
def test_what_is_ambiguous_names_its_cause(tmp_path, files, data, cause):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, files, data=data)


@pytest.mark.parametrize("globs", [["images/*"], ["*.JPG"], ["**/*.jpg"], ["!masks/*"], "*.jpg"])
def test_include_picks_files(tmp_path, globs):
    files = under("a", "b", names=("images/1.jpg", "masks/1.png"))
    assert read(tmp_path, files, include=globs) == {"a/images/1.jpg": "a", "b/images/1.jpg": "b"}


IN_CLASSES = {"a/1.jpg": "a", "b/2.jpg": "b"}


@pytest.mark.parametrize(
    ("files", "place"),
    [
        (under("dataset/train", "dataset/test") | flat("single_prediction"), "dataset/train/"),
        (under("X/X/train", "X/X/valid") | flat("test/test"), "X/X/train/"),
        (under("cells", "cells/cells"), "cells/"),
        (under(".") | {"sources.csv": "file,author\na/1.jpg,x\nb/2.jpg,x\n"}, ""),
        (under("w") | {"predictions.csv": "path,label\nw/a/1.jpg,b\n"}, "w/"),
        (
            under(".", names=("a/1.jpg", "b/2.jpg", "b/3.jpg"))
            | {"train.txt": "a/1.jpg 0\nb/2.jpg 1", "test.txt": "b/3.jpg 1"},
            "",
        ),
        (
            under("images", names=("a/1.jpg", "b/2.jpg", "b/3.jpg"))
            | {
                "meta/train.txt": "a/1\nb/2\n",
                "meta/test.txt": "b/3\n",
                "meta/classes.txt": "a\nb",
            },
            "images/",
        ),
    ],
)
def test_what_lies_beside_the_classes_is_not_trained_on(tmp_path, files, place):
    assert read(tmp_path, files) == {place + name: label for name, label in IN_CLASSES.items()}


def test_one_list_for_the_folders_of_several_splits(tmp_path):
    files = flat("data/train", "data/test")
    files["metadata.csv"] = "file_name,label\ndata/train/1.jpg,a\ndata/test/2.jpg,b\n"
    assert read(tmp_path, files) == {"data/train/1.jpg": "a"}
    assert read(tmp_path, files, "evaluate") == {"data/test/2.jpg": "b"}


@pytest.mark.parametrize("unlabelled", ["test", "test/unknown"])
def test_an_unlabelled_test_split_gives_way_to_a_listed_validation_split(tmp_path, unlabelled):
    files = under("train") | flat("val", unlabelled) | {"meta/val.txt": "1.jpg a\n2.jpg b\n"}
    assert read(tmp_path, files, "evaluate", classes="ab") == {"val/1.jpg": "a", "val/2.jpg": "b"}


def test_a_class_may_be_named_like_a_column(tmp_path):
    files = flat("x") | {"l.csv": "filename,Label,set\n1.jpg,1,0\n2.jpg,0,1\n"}
    assert read(tmp_path, files) == {"x/1.jpg": "Label", "x/2.jpg": "set"}


def test_a_row_of_no_split_is_left_out(tmp_path, caplog):
    files = {"1.jpg": None, "l.csv": "path,label,split\n1.jpg,a,train\n2.jpg,a,test\n3.jpg,a,\n"}
    assert (
        read(tmp_path, files, data="l.csv") == {"1.jpg": "a"} and "whose split is ''" in caplog.text
    )
