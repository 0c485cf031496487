# A tag such as v0.2.0 pushes the image, and drafts a release with the archive and the wheel.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Check that the tag is the version in Cargo.toml
        run: grep --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml

  packages:
    needs: version
    runs-on: ubuntu-24.04
    # The oldest system that Sublet supports, so that its glibc is enough.
    container: rust:1.95-bookworm
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Build the archive and the wheel
        run: |
          git config --global --add safe.directory "$PWD"
          archive=$(deploy/build-archive)
          deploy/build-wheel "$archive" dist
          cp "$archive" dist
      - name: Install the wheel, and ask it about an image
        run: |
          python3 -m venv /tmp/installed
          /tmp/installed/bin/pip install --no-cache-dir dist/*.whl
          SUBLET_BIN=/tmp/installed/bin/sublet deploy/quickstart --once | tee /tmp/answer
          grep --ignore-case '^Answer:.*hello' /tmp/answer
      - uses: actions/upload-artifact@v6
        with:
          name: packages
          path: dist
          if-no-files-found: error

  image:
    needs: version
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Make room for CUDA's images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build and push the image
        env:
          TOKEN: ${{ github.token }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
          docker build --file deploy/Dockerfile --build-arg SUBLET_COMMIT="${GITHUB_SHA::9}" --tag "$image" .
          docker run --rm "$image" --version
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$image"

  release:
    needs: [packages, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: packages
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum sublet-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "CHANGELOG.md has what is new." sublet-* SHA256SUMS
