# Sourced by the scripts here and by tests/run, from the root of the checkout: what a fresh Debian or Ubuntu machine lacks.

# Installs the packages that llama.cpp's build and the Python scripts need, if any are missing.
install_packages() {
  local package missing=() as_root=()
  if ! command -v dpkg-query >/dev/null; then
    echo "Not Debian or Ubuntu: make sure that you have $*." >&2
    return
  fi
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

install_build_tools() {
  install_packages ca-certificates ccache cmake g++ libclang-dev make pkg-config python3-venv
  if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: python3 is older than 3.11; use Debian 12, Ubuntu 24.04 or later" >&2
    return 1
  fi
  if ! command -v cargo >/dev/null; then
    echo "error: cargo is not on the PATH; install Rust with rustup" >&2
    return 1
  fi
}

# Installs the programs that read sounds, videos, PDFs, TIFF, HEIC and AVIF.
install_readers() {
  local codecs=(libheif-plugin-dav1d libheif-plugin-libde265)
  # Debian 12's libheif has its codecs inside.
  ! grep -qsx VERSION_CODENAME=bookworm /etc/os-release || codecs=()
  install_packages ffmpeg fonts-urw-base35 imagemagick libvips-tools poppler-data poppler-utils "${codecs[@]}"
}

make_venv() {
  # By its real path: a venv cannot move, and .cache may be a link.
  [[ -x .cache/venv/bin/pip && -x .cache/venv/bin/python ]] || python3 -m venv --clear "$(realpath -m .cache/venv)"
}

# Brings .cache/venv up to the requirements file $1. pip does nothing, and stays offline, if it already is.
install_python() {
  make_venv
  .cache/venv/bin/pip install --quiet --disable-pip-version-check --requirement "$1"
}

# The version of NVIDIA's packages. The cards have been run with 13.0, whose headers clash with those of glibc 2.42.
cuda_version() {
  if (($(getconf GNU_LIBC_VERSION | cut -d . -f 2) < 42)); then echo 13.0.2; else echo 13.3.1; fi
}

# Builds the whole workspace with one profile and one set of features, so that llama.cpp is compiled only once.
# shellcheck disable=SC2120
build() {
  # If llama-cpp-sys-2's build script runs again, it stumbles over the links that it left the first time.
  [[ ! -d $release ]] || find "$release" -maxdepth 2 -name 'lib*.so' -xtype l -delete
  cargo build --release --workspace --locked "$@"
}

release=${CARGO_TARGET_DIR:-target}/release
