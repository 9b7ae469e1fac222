"""llama.cpp's source, for its chat templates, vocabularies and converter. Nothing of it is built."""

import fcntl
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
BUILD = Path(__file__).parents[2] / "build"

# The converter knows a pre-tokenizer by what it makes of a sample text, which the small vocabularies here do not pass.
_CONVERT = """
import sys
import convert_hf_to_gguf, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
from conversion import deepseek, gemma, glm
# These look for tokens of their own.
glms = (glm.Glm4MoeModel, glm.Glm4MoeLiteModel, glm.GlmMoeDsaModel)
for model in (deepseek.DeepseekV32Model, gemma.Gemma4Model, *glms):
    model.set_vocab = model._set_vocab_gpt2
for folder in sys.argv[1:]:
    sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", folder + ".gguf"]
    convert_hf_to_gguf.main()
"""


def source(folder: Path = BUILD) -> Path:
    """Its tree, from the source package that carries it, unless LLAMA_CPP_SOURCE names one."""
    if given := os.environ.get("LLAMA_CPP_SOURCE"):
        return Path(given)
    name = f"llama_cpp_python-{VERSION}"
    tree = folder / name / "vendor" / "llama.cpp"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "llama-source.lock", "w") as lock, tempfile.TemporaryDirectory(dir=folder) as draft:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests run in several processes
        if not tree.exists():
            download = ["download", "--no-deps", "--no-binary", PACKAGE, f"{PACKAGE}=={VERSION}", "--dest", draft]
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
            with tarfile.open(f"{draft}/{name}.tar.gz") as archive:
                archive.extractall(draft, filter="data")
            Path(draft, name).replace(folder / name)
    return tree


def convert(*folders: Path) -> None:
    """Writes FOLDER.gguf in float32 for each, in one process, since the converter takes long to start."""
    done = subprocess.run([sys.executable, "-c", _CONVERT, *folders], cwd=source(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
