"""A Linux in QEMU, with no network but loopback, that serves NFS and SMB to itself. It runs this machine's programs."""

import pathlib
import shlex
import shutil
import subprocess
import sys

from support import ROOT, missing

KERNEL = ROOT / ".tools/guest"
SMB = "user=root,password=loopback,nosharesock"
MOUNTS = {
    "smb": ("cifs", "//127.0.0.1/share/smb", SMB),
    "nfs4": ("nfs4", "127.0.0.1:/nfs4", "nosharecache"),
    "nfs3-nolock": ("nfs", "127.0.0.1:/tmp/share/nfs3-nolock", "vers=3,nolock,nosharecache"),
    "smb-nolease": ("cifs", "//127.0.0.1/share/smb-nolease", f"{SMB},nolease"),
    "smb-nobrl": ("cifs", "//127.0.0.1/share/smb-nobrl", f"{SMB},nobrl"),
}
INIT = """#!/busybox sh
/busybox mkdir -p /sbin /bin /host /lib
/busybox --install -s /bin
ln -s /busybox /sbin/modprobe
for module in {modules}; do insmod /$module; done
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro host /host
ln -s /host{kernel}/lib/modules /lib/modules
mount -t proc proc /host/proc; mount -t sysfs sys /host/sys; mount -t devtmpfs dev /host/dev
for each in tmp run var/log var/cache var/lib/nfs var/lib/samba; do mount -t tmpfs tmp /host/$each; done
for module in nfsd nfsv3 nfsv4 cifs; do modprobe $module; done
ip link set lo up; hostname guest
cp /job /host/tmp/job
chroot /host /bin/sh /tmp/job
poweroff -f
"""
SERVERS = """
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
mkdir -p /tmp/share /run/rpcbind /run/samba /var/lib/samba/private /var/log/samba /var/cache/samba
mkdir -p /var/lib/nfs/v4recovery && touch /var/lib/nfs/etab /var/lib/nfs/rmtab
mount -t tmpfs share /tmp/share
mount -t nfsd nfsd /proc/fs/nfsd
rpcbind
exportfs -o rw,fsid=0,no_root_squash,no_subtree_check 127.0.0.1:/tmp/share
rpc.mountd
rpc.nfsd --grace-time 10 --lease-time 10
printf '[global]\\nload printers = no\\n[share]\\npath = /tmp/share\\nread only = no\\n' > /tmp/smb.conf
printf 'loopback\\nloopback\\n' | smbpasswd -c /tmp/smb.conf -s -a root
smbd -s /tmp/smb.conf
"""


def _job(script):
    lines = [SERVERS]
    for name, (kind, source, options) in MOUNTS.items():
        for side in ("here", "there"):
            lines.append(f"mkdir -p /tmp/share/{name} /tmp/{name}/{side}")
            mount = f"mount -t {kind} -o {options} {source} /tmp/{name}/{side}"
            lines.append(f"for try in 1 2 3 4 5 6; do {mount} && break; [ $try = 6 ] && exit; sleep 3; done")
    return "\n".join([*lines, shlex.join([sys.executable, "-u", str(script), *(f"/tmp/{name}" for name in MOUNTS)])])


def _modules_for_the_root(version):
    command = ["modprobe", "-d", KERNEL, "-S", version, "--show-depends", "-a", "virtio_pci", "9pnet_virtio", "9p"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return list(dict.fromkeys(pathlib.Path(line.split()[1]) for line in lines if line.startswith("insmod")))


def run(script, folder):
    """Give what a script prints, whose arguments are a folder for each of MOUNTS, with `here` and `there` in it."""
    if not (shutil.which("qemu-system-x86_64") and (images := list(KERNEL.glob("boot/vmlinuz-*")))):
        missing("QEMU and a kernel")
    modules = _modules_for_the_root(images[0].name.removeprefix("vmlinuz-"))
    (root := folder / "root").mkdir()
    for file in (shutil.which("busybox"), *modules):
        shutil.copy(file, root)
    (root / "init").write_text(INIT.format(modules=" ".join(each.name for each in modules), kernel=KERNEL.resolve()))
    (root / "init").chmod(0o755)
    (root / "job").write_text(_job(script))
    subprocess.run("find . | busybox cpio -o -H newc > ../initrd", shell=True, cwd=root, check=True)
    command = ["qemu-system-x86_64", "-m", "2G", "-cpu", "max", "-nographic", "-no-reboot", "-nic", "none"]
    command += ["-kernel", images[0], "-initrd", folder / "initrd", "-append", "console=ttyS0 quiet panic=-1"]
    command += ["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]
    with (folder / "console").open("w") as console:
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=console, stderr=console, check=False)
    return (folder / "console").read_text(errors="replace")
