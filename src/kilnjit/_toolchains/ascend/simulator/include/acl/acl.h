// Kernel files include this for aclrtStream, which PTO's simulator declares itself.
