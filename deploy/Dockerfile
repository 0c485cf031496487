# From the root of the checkout:
#
#   docker build -f deploy/Dockerfile --build-arg SUBLET_COMMIT="$(git rev-parse --short=9 HEAD)" -t sublet:0.1.0 .

FROM rust:1.95-slim-bookworm AS rust

FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS build
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]
WORKDIR /source
COPY . .
# RTX 3090, 4090 and 5090.
ARG CUDA_ARCHITECTURES="86-real;89-real;120-real"
# For --version, since the build sees no repository.
ARG SUBLET_COMMIT=""
# hadolint ignore=SC1091,SC2154
RUN source deploy/setup.sh \
    && install_build_tools \
    && build \
    && install -D --target-directory /opt/sublet "$release/sublet" "$release"/lib*.so.0 \
    && deploy/build-cuda-plugin /opt/sublet

FROM nvidia/cuda:12.8.1-runtime-ubuntu24.04
# Ubuntu keeps only the latest version of a package, so a pinned one would soon be gone.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl libgomp1 libssl3t64 \
       ffmpeg fonts-urw-base35 imagemagick libheif-plugin-dav1d libheif-plugin-libde265 libvips-tools \
       poppler-data poppler-utils \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home sublet \
    && install --directory --owner sublet --mode 700 /run/sublet
COPY --from=build /opt/sublet /opt/sublet
USER 10001
ENV LLAMA_ARG_HOST=0.0.0.0
EXPOSE 8080 8081
ENTRYPOINT ["/opt/sublet/sublet"]
