#!/usr/bin/env bash
# light/install.sh FOLDER [all]  Makes an environment that runs packages, without TensorFlow, Keras, JAX, Beam or kfp.
# It is for classes, findings and numbers of DICOM images, photos and texts. `all` adds masks, volumes, slides and gs://.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
folder=${1:-} parts=${2:-images}
fail() { echo "Error: $1" >&2 && exit 1; }
[[ -n $folder && $parts =~ ^(images|all)$ ]] || fail "Run it as: light/install.sh FOLDER [all]"
[[ ! -e $folder || -e $folder/.scanshard-light || -z $(ls -A "$folder") ]] || fail "$folder holds other files. Name a new folder."

"${PYTHON:-python3}" -m venv --clear "$folder"
touch "$folder/.scanshard-light"
python=$(cd "$folder" && pwd)/bin/python
pip() { "$python" -m pip --quiet --disable-pip-version-check --no-cache-dir "$@"; }
pip install --no-deps --no-compile --requirement "$project/light/$parts.txt"
if [[ -z ${WHEEL:-} ]]; then # pip builds inside the folder that it is given, so it gets a copy
  WHEEL=$(mktemp -d)
  trap 'rm -rf "$WHEEL"' EXIT
  cp -a "$project"/{pyproject.toml,README.md,LICENSE,src,beam_jobs,components,pipelines} "$WHEEL"
fi
pip install --no-deps --no-compile "$WHEEL"
pip uninstall --yes pip setuptools

# What follows is never loaded. The versions are pinned, and tests/test_light.py runs on what is left.
cd "$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
find . -type d \( -name tests -o -name test_files -o -name include -o -name sample_data \) -prune -exec rm -rf {} +
find . \( -name '*.c' -o -name '*.cc' -o -name '*.a' -o -name '*.pxi' -o -name '*.pyx' \) -delete
rm -rf pyarrow/*flight* pyarrow/libarrow_python.so{,.*.*} onnxruntime/capi/libonnxruntime.so.* pygments
rm -rf onnxruntime/{quantization,tools,transformers} matplotlib/mpl-data/fonts/{afm,pdfcorefonts,ttf/{STIX,cm,DejaVuSerif}*}
find fontTools -name '*.so' -delete # each has a twin in Python
# Codecs that no DICOM file, TIFF or photo that Scanshard reads can hold.
rm -f imagecodecs/_{aec,avif,bcn,bitshuffle,blosc,blosc2,cms,lzfse,lzham,meshopt,pcodec,pglz,quantize,rcomp,rgbe}.*
rm -f imagecodecs/_{sperr,sz3,szip,ultrahdr,zfp}.* PIL/_avif.* pillow.libs/libavif*
rm -f imagecodecs.libs/lib{aom,avif,blosc,cpcodec,dav1d,rav1e,SPERR,Svt,SZ3,uhdr,zfp}*
if [[ $parts == images ]]; then # only the intervals of scores need SciPy, and only its sparse matrices
  find scipy -mindepth 1 -maxdepth 1 -type d ! -name '_*' ! -name sparse -exec rm -rf {} +
  rm -rf scipy.libs scipy/sparse/{csgraph,linalg} pydicom/sr
fi

# Compiles only the modules that a prediction imports, so that the first one is as quick as any.
env -u PYTHONDONTWRITEBYTECODE "$python" -c 'import scanshard.cli, scanshard.commands.serving, scanshard.commands.predict
import scanshard.prediction.onnx_runtime, scanshard.results.reports.charts, scanshard.sources.dicom, scipy.sparse, uvicorn
import cryptography.hazmat.primitives.asymmetric.x25519, pyarrow.acero, platformdirs'
echo "Installed $(du -sm "$(dirname "$python")/.." | cut -f1) MiB. Next: $folder/bin/scanshard predict PACKAGE SCANS predictions"
