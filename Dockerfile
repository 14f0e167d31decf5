# Two targets, "cpu" and "cuda", from the wheel of `make wheel`. See docs/containers.md.

# Any Debian or Ubuntu whose python3 is 3.11 or later.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && useradd --uid 10001 --create-home gds \
    && install -d -o gds -g gds /data

FROM python AS build-cpu
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        python3-pip
# For a package mirror. They do not reach the final images.
ARG PIP_INDEX_URL
ARG PIP_CERT
# Such as "dask,zarr".
ARG EXTRAS=""
ENV PIP_NO_CACHE_DIR=1 PIP_PYTHON=/opt/gds-store/bin/python
COPY dist /dist
RUN python3 -m venv --without-pip /opt/gds-store \
    && pip install --no-index --no-deps --find-links /dist gds-store \
    && pip install --only-binary :all: "gds-store${EXTRAS:+[$EXTRAS]}" \
    && cd /opt/gds-store/lib/python3*/site-packages \
    && find numpy -type d -name tests -prune -exec rm -r {} + \
    && rm -r pygments/lexers/__pycache__

FROM build-cpu AS build-cuda
ARG PIP_INDEX_URL
ARG PIP_CERT
ARG CUDA=13
# cuFile comes with KvikIO. CuPy compiles its kernels with NVRTC, against the runtime's headers.
# Add "cublas" for matrix products, and "cufft", "curand", "cusolver" or "cusparse" likewise.
ARG CUDA_LIBRARIES=cudart,nvrtc
# KvikIO's own requirements would bring all of those, a gigabyte and more.
RUN pip install "cupy-cuda${CUDA}x>=14.2" "libkvikio-cu${CUDA}==26.10.*" packaging \
        "cuda-toolkit[${CUDA_LIBRARIES}]==${CUDA}.*" \
    && pip install --no-deps "kvikio-cu${CUDA}==26.10.*"

FROM python AS runtime
ENV PATH=/opt/gds-store/bin:$PATH
USER 10001
WORKDIR /data
CMD ["gds-store", "doctor"]

FROM runtime AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/gds-store /opt/gds-store

FROM runtime AS cpu
COPY --from=build-cpu /opt/gds-store /opt/gds-store
