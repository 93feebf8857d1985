// An empty stand-in. Kernel files include this header for aclrtStream, which PTO's simulator already declares.
