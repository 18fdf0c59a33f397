# Every image: `make image`. Nothing installs at run time.
ARG BASE=python:3.11-slim-bookworm
# Dataflow needs the launcher's and the workers' Python and Beam to match; keep this tag in step with both.
ARG BEAM_SDK=apache/beam_python3.11_sdk:2.78.0

FROM ${BEAM_SDK} AS beam-sdk

FROM ${BASE} AS python
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
# Kubernetes can tell that a user is not root only from its number, so `USER` gives that.
RUN python3 -m venv /opt/venv && useradd --create-home --uid 1000 scanshard

FROM python AS installer
COPY constraints.txt /build/
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --quiet --no-cache-dir --constraint /build/constraints.txt uv
ENV PATH=$PATH:/opt/uv/bin UV_PYTHON=/opt/venv/bin/python UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_NATIVE_TLS=1
WORKDIR /build

FROM installer AS wheel
COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY beam_jobs beam_jobs
COPY components components
COPY pipelines pipelines
RUN uv build --quiet --wheel --out-dir /wheel

FROM installer AS default-packages
COPY pyproject.toml ./
# These images never see a GPU, and the same TensorFlow without its CUDA kernels is a gigabyte smaller.
RUN echo 'tensorflow; platform_machine != "x86_64"' > overrides.txt \
    && uv pip install --quiet --constraint constraints.txt --override overrides.txt --requirement pyproject.toml \
    --extra openslide 'apache-beam[gcp]' "tensorflow-cpu==$(sed -n 's/^tensorflow==//p' constraints.txt); platform_machine == 'x86_64'"

FROM installer AS tpu-packages
COPY docker/tpu.txt ./
RUN uv pip install --quiet --requirement tpu.txt

FROM installer AS tpu-tensorflow-packages
COPY docker/tpu-tensorflow.txt ./
RUN uv pip install --quiet --requirement tpu-tensorflow.txt

FROM installer AS gpu-packages
COPY docker/gpu.txt ./
RUN uv pip install --quiet --requirement gpu.txt

FROM python AS project
COPY --from=wheel /wheel /wheel
RUN pip install --quiet --no-cache-dir --no-deps /wheel/*.whl

# Each image copies the project last, so that a change to it rebuilds and pushes only a small layer.
# The TPU images stay root, which owns the TPU's device files.
FROM python AS tpu
COPY --from=tpu-packages /opt/venv /opt/venv
COPY --from=project /opt/venv /opt/venv

FROM python AS tpu-tensorflow
# Or its GCS client keeps every shard that it has read.
ENV GCS_READ_CACHE_MAX_SIZE_MB=0 GCS_READ_CACHE_BLOCK_SIZE_MB=64
COPY --from=tpu-tensorflow-packages /opt/venv /opt/venv
RUN ln -s "$(find /opt/venv -name libtpu.so)" /lib/libtpu.so
COPY --from=project /opt/venv /opt/venv

FROM python AS gpu
COPY --from=gpu-packages /opt/venv /opt/venv
COPY --from=project /opt/venv /opt/venv
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM python AS serving-packages
COPY light /build/light
COPY --from=wheel /wheel /wheel
RUN WHEEL=$(ls /wheel/*.whl) PYTHON=$(readlink -f /opt/venv/bin/python3) /build/light/install.sh /opt/light all

# Vertex AI calls it from outside, and names the package in AIP_STORAGE_URI.
FROM python AS serving
COPY --from=serving-packages /opt/light /opt/light
ENV PATH=/opt/light/bin:$PATH
USER 1000
EXPOSE 8080
CMD ["scanshard", "serve", "--host=0.0.0.0"]

FROM python AS with-beam
COPY --from=default-packages /opt/venv /opt/venv
COPY --from=project /opt/venv /opt/venv

# Beam's boot program writes to folders that Dataflow mounts for root.
FROM with-beam AS dataflow
COPY --from=beam-sdk /opt/apache/beam /opt/apache/beam
ENV RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
ENTRYPOINT ["/opt/apache/beam/boot"]

FROM with-beam AS default
USER 1000
