"""Ending with the program that started us. The light processes use this, so it imports only what is built in.

A killed host cannot stop its children, and the others among them may hold our input open, so its end is no sign.
"""

import _thread
import os
import sys
import time


def end_with_parent() -> None:
    def watch(parent: int) -> None:
        _outlive(parent)
        os._exit(0)

    _thread.start_new_thread(watch, (_parent(),))


if sys.platform != "win32":
    _parent = os.getppid

    def _outlive(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)

else:
    import _winapi

    _WAIT_AND_QUERY = 0x00100000 | 0x1000  # SYNCHRONIZE | PROCESS_QUERY_LIMITED_INFORMATION

    def _parent() -> int:
        """Not `os.getppid`, which takes a snapshot of the process, and so crashes Wine."""
        return _program_and_parent(_winapi.GetCurrentProcess())[1]

    def _outlive(parent: int) -> None:
        """A parent's id never changes here. And with no `exec`, launchers stay between us and the host: watch all."""
        launchers = ["axiowl.exe", "cmd.exe"]
        if sys.prefix != sys.base_prefix:
            launchers.append(os.path.normcase(sys.executable))  # a venv's python.exe only starts the real one
        handles = []
        while True:
            try:
                handles.append(_winapi.OpenProcess(_WAIT_AND_QUERY, False, parent))
            except OSError:  # another user's, such as a service; or one that only started us and left
                break
            program, parent = _program_and_parent(handles[-1])
            name = program if program in launchers else os.path.basename(program)
            if name not in launchers:
                break
            launchers.remove(name)
        while not handles:
            time.sleep(3600)
        _winapi.WaitForMultipleObjects(handles, False, _winapi.INFINITE)

    def _program_and_parent(handle: int) -> tuple[str, int]:
        import ctypes

        process, path = ctypes.c_void_p(handle), ctypes.create_unicode_buffer(32768)
        ctypes.windll.kernel32.QueryFullProcessImageNameW(process, 0, path, ctypes.byref(ctypes.c_ulong(len(path))))
        basics = (ctypes.c_size_t * 6)()  # PROCESS_BASIC_INFORMATION, whose last field is the parent's id
        ctypes.windll.ntdll.NtQueryInformationProcess(process, 0, basics, ctypes.sizeof(basics), None)
        return os.path.normcase(path.value), basics[5]
