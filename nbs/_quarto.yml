project:
  type: website
  output-dir: _docs

website:
  title: ngld_nb
  sidebar:
    search: true
    contents: auto

format:
  html:
    toc: true
