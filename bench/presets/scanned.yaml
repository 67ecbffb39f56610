# Summer stands under a dense grid flight with exact poses. The checks add the scans.
extends: exact.yaml
season: leaf-on
survey: {pattern: grid, views: 64, slabs: 2}
