"""The folder that `hangdoctor run` puts on its job's PYTHONPATH under Yama. It must hold no other module."""
