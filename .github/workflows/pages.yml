name: Pages

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: write  # to push the branch gh-pages

concurrency: pages

jobs:
  publish:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: quarto-dev/quarto-actions/setup@v2
      - name: Build the site, with notebooks that install this commit
        run: |
          repository="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          site="https://$GITHUB_REPOSITORY_OWNER.github.io/${GITHUB_REPOSITORY#*/}"
          make docs FLAGS="--repository $repository --ref $GITHUB_SHA --site $site"
      - name: Push it
        run: |
          git config user.name "$GITHUB_ACTOR"
          git config user.email "$GITHUB_ACTOR@users.noreply.github.com"
          pipx run ghp-import --no-jekyll --no-history --push --branch gh-pages _docs
