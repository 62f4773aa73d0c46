"""What emitted PTODSL imports. Each module loads without `ptodsl`, which is needed only while a kernel is traced."""
