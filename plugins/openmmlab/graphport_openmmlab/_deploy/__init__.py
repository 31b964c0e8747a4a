"""``deploy``: the command line and the files of mmdeploy's tools/deploy.py."""
