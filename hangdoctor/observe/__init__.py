"""Reading live processes and GPUs. Nothing else in hangdoctor touches a job."""
