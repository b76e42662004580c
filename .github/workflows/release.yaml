# Publishes a tag such as v0.2.0. actionlint checks this file, but it has never run. See CONTRIBUTING.md.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      - name: Check that the tag names the version
        run: |
          version=$(python -m tools.version)
          [ "$GITHUB_REF_NAME" = "v$version" ] || { echo "pyproject.toml has version $version" >&2; exit 1; }
          echo "VERSION=$version" >>"$GITHUB_ENV"

      - name: Test and build
        run: make lint test dist

      - name: Push the image
        if: vars.IMAGE != ''
        env:
          IMAGE: ${{ vars.IMAGE }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          printf %s "$REGISTRY_PASSWORD" | docker login --username "$REGISTRY_USER" --password-stdin "${IMAGE%%/*}"
          docker build --tag "$IMAGE:$VERSION" .
          docker push "$IMAGE:$VERSION"

      - name: Publish the wheel, the source package and the chart
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes-file CHANGELOG.md
