import subprocess
import sys

import pytest

from tapster.native.errors import StartupError
from tapster.proxy.config import ModelEntry
from tapster.proxy.models.files.gguf_names import choose_model, list_models
from tapster.proxy.models.files.locate import ModelFile, locate_model
from tapster.proxy.models.files.projectors import locate_projector

PARTS = [f"Big-Q6_K-0000{index}-of-00003.gguf" for index in (1, 2, 3)]


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"GGUF")


def test_a_file_is_found_under_the_home_folder(tmp_path, monkeypatch):
    put(tmp_path, "Nemo-12B.v2.gguf")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))

    found = locate_model("~/Nemo-12B.v2.gguf", tmp_path)

    assert found == ModelFile(tmp_path / "Nemo-12B.v2.gguf", "Nemo-12B.v2")


@pytest.mark.parametrize(
    "name",
    ["x.gguf", "models/x.gguf", "./a/b", "a/b/c", r"C:\x\y.gguf", "C:/x", "C:y.gguf", r"\\?\C:\x"],
)
def test_a_missing_path_is_not_taken_for_a_repo(tmp_path, name):
    with pytest.raises(StartupError) as error:
        locate_model(name, tmp_path)

    assert str(error.value).startswith(f"{name}: no such file or folder. Give")


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("a.gguf", "download it again"), ("a.safetensors", "its folder"), ("a.bin", "use a GGUF")],
)
def test_another_kind_of_file_is_explained(tmp_path, name, remedy):
    (tmp_path / name).write_text("<html>")

    with pytest.raises(StartupError, match=f"not a GGUF file.*{remedy}"):
        locate_model(str(tmp_path / name), tmp_path)


@pytest.mark.parametrize("name", ["", "Q6_K", f"Q6_K/{PARTS[0]}", f"Q6_K/{PARTS[2]}"])
def test_any_part_or_the_folder_gives_the_first_part(tmp_path, name):
    put(tmp_path / "Q6_K", *PARTS)

    found = locate_model(str(tmp_path / name), tmp_path)

    assert found == ModelFile(tmp_path / "Q6_K" / PARTS[0], "Big-Q6_K")


@pytest.mark.parametrize("missing", PARTS[:2])
def test_a_missing_part_is_named(tmp_path, missing):
    put(tmp_path, *set(PARTS) - {missing})

    with pytest.raises(StartupError, match=f"lacks {missing}"):
        locate_model(str(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("names", "quant", "chosen"),
    [
        ("m-Q8_0 m-Q4_K_M m-Q4_K_S", "", "m-Q4_K_M"),
        ("m-F16 m-Q2_K m-Q5_K_M", "", "m-Q5_K_M"),
        ("m mmproj-Q4_K_M m-imatrix m-bf16.imatrix", "", "m"),
        ("m-Q4_K_M-imatrix imatrix", "", "m-Q4_K_M-imatrix"),
        ("m.Q4_K m.Q4_K_M", ":q4_k", "m.Q4_K"),
        ("m-BF16 m-f16 m-f16-Q8_0 mmproj-F16", ":F16", "m-f16"),
        ("m_q4_0 m_Q4_0_4_4 m_IQ4_0", ":Q4_0", "m_q4_0"),
        ("m-Q4_K_M m-UD-Q4_K_M", ":ud-q4_k_m", "m-UD-Q4_K_M"),
        ("m-Q4_K_M m-UD-Q4_K_M", ":m-Q4_K_M", "m-Q4_K_M"),
    ],
)
def test_the_quant_chooses_the_file(tmp_path, names, quant, chosen):
    put(tmp_path, *(f"{name}.gguf" for name in names.split()))

    assert locate_model(f"{tmp_path}{quant}", tmp_path).name == chosen


@pytest.mark.parametrize(
    ("names", "quant"),
    [
        ("m-Q4_K_M m-Q8_0", ":Q4_K"),
        ("m-BF16", ":F16"),
        ("a-Q4_K_M b-Q8_0", ""),
        ("a-Q8_0 b-Q8_0", ":Q8_0"),
        ("old/m-Q8_0 new/m-Q8_0", ""),
    ],
)
def test_an_unclear_choice_lists_names_that_work(tmp_path, names, quant):
    files = [f"{name}.gguf" for name in names.split()]
    put(tmp_path, *files)

    with pytest.raises(StartupError, match="Name one of these") as error:
        locate_model(f"{tmp_path}{quant}", tmp_path)

    offered = str(error.value).splitlines()[1:]
    found = {locate_model(name.strip(), tmp_path).path for name in offered}
    assert found == {tmp_path / file for file in files}


def test_a_folder_without_a_model_says_so(tmp_path):
    put(tmp_path, "mmproj-F16.gguf")

    with pytest.raises(StartupError, match="has no GGUF model"):
        locate_model(str(tmp_path), tmp_path)


def test_a_local_gguf_loads_no_heavy_package(tmp_path):
    put(tmp_path, "m.gguf")
    script = (
        "import pathlib, sys\n"
        "from tapster.proxy.models.files.locate import locate_model\n"
        "locate_model(sys.argv[1], pathlib.Path())\n"
        "print({'gguf', 'huggingface_hub', 'tqdm'} & set(sys.modules))"
    )

    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)

    assert output.strip() == "set()"


@pytest.mark.parametrize(
    ("files", "quant", "chosen"),
    [
        (
            "gpt-oss-20b-MXFP4 eagle3-gpt-oss-20b-Q8_0 eagle3-gpt-oss-20b-BF16",
            None,
            "gpt-oss-20b-MXFP4",
        ),
        ("m-MXFP4 dspark-m-BF16 dspark-m-MXFP4", "mxfp4", "m-MXFP4"),
        ("m-BF16 m-MXFP4_MOE", None, "m-MXFP4_MOE"),
        ("m-BF16 m-Q8_0 mtp-m-Q4_0 MTP-m-Q4_K_M dflash-m-Q8_0 mmproj-m-Q8_0", None, "m-Q8_0"),
        ("m-mtp-Q8_0 Q8_0/m-Q8_0", "Q8_0", "Q8_0/m-Q8_0"),
        ("Qwen-MTP-Q4_K_M Qwen-MTP-Q8_0", None, "Qwen-MTP-Q4_K_M"),
        ("smtp-helper-Q4_0", None, "smtp-helper-Q4_0"),
    ],
)
def test_draft_heads_are_not_the_model_and_mxfp4_is_a_quant(files, quant, chosen):
    models = list_models(f"{name}.gguf" for name in files.split())

    assert choose_model(models, quant, "a/b") == f"{chosen}.gguf"


@pytest.mark.parametrize(
    ("files", "projector"),
    [
        ("gemma-3-Q4_K_M gemma-3-Q8_0 mmproj-F32 mmproj-F16 mmproj-BF16", "mmproj-F16"),
        ("gemma-3-UD-Q4_K_XL gemma-3-Q8_0 mmproj-model-f16", "mmproj-model-f16"),
        ("Gemma_3.i1-Q4_K_M nemo-Q8_0 gemma-3.mmproj-Q8_0 mmproj-nemo-f16", "gemma-3.mmproj-Q8_0"),
        ("Q8_0/big-Q8_0-00001-of-00001 MMPROJ-big-F16", "MMPROJ-big-F16"),
        ("nemo-Q4_K_M gemma-3-Q4_K_M mmproj-F16", None),
        ("nemo-Q4_K_M gemma-3-Q4_K_M mmproj-gemma-3-F16", None),
        ("nemo-Q4_K_M mmproj-a-F16 mmproj-b-F16 ._mmproj-nemo", None),
    ],
)
def test_the_first_files_projector_is_found_only_if_the_names_tell(tmp_path, files, projector):
    names = [f"{name}.gguf" for name in files.split()]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"GGUF")

    found = locate_projector(ModelEntry(), locate_model(str(tmp_path / names[0]), tmp_path))

    assert (found and found.path.stem) == projector
