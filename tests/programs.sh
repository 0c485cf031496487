# Sourced by tests/run, after deploy/setup.sh: other people's programs that the tests run.

# Debian starts a server as it installs it, on every interface. The tests run their own, on loopback.
install_servers() {
  local server as_root=()
  ((EUID == 0)) || as_root=(sudo)
  for server in "$@"; do
    PATH=$PATH:/usr/sbin command -v "$server" >/dev/null && continue
    install_packages "$server"
    [[ ! -d /run/systemd/system ]] || "${as_root[@]}" systemctl disable --now "$server"
  done
}

# They make the pictures that Pillow cannot.
install_writers() {
  local codecs=(libheif-plugin-x265)
  ! grep -qsx VERSION_CODENAME=bookworm /etc/os-release || codecs=()
  install_packages libheif-examples libjpeg-turbo-progs "${codecs[@]}"
}

# Debian has no Jaeger. Without micromamba its one test is skipped, and pytest says so.
install_jaeger() {
  [[ ! -x .cache/conda/bin/jaeger-all-in-one ]] || return 0
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$(realpath -m .cache/conda)" --channel conda-forge jaeger-all-in-one=1.31
  else
    echo "warning: Jaeger comes from conda-forge, and micromamba is not installed" >&2
  fi
}

# Debian has no actionlint either.
install_linters() {
  [[ -x .cache/linters/bin/actionlint ]] || ! command -v micromamba >/dev/null ||
    micromamba create --yes --quiet --prefix "$(realpath -m .cache/linters)" --channel conda-forge actionlint=1.7 shellcheck
}

# Ubuntu's Chromium is a snap, which runs in no container, so there Playwright fetches its own.
install_browser() {
  if command -v chromium >/dev/null; then
    return
  elif grep -qx ID=debian /etc/os-release; then
    install_packages chromium fonts-dejavu-core
  else
    playwright install --with-deps chromium
  fi
}
