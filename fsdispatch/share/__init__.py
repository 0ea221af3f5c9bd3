"""The only code that touches a farm's files, with every NFS and SMB remedy."""
